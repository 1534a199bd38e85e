"""Loading models, and importing them into Relax."""
