"""From a Relax module to a compiled model."""
