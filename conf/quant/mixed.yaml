# Chooses each layer's weight bits, for the size that `weight_bits` would give them all.
# For another goal, set max_weight_mb, min_agreement or min_sqnr_db.
mixed: true
weight_bits: 4
activation_bits: 8
