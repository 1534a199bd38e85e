"""The scheme of `relay.quantize`: symmetric, per tensor, rescaled in fixed point."""
