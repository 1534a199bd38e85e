import numpy as np

import qtvm
from qtvm.devices.verification import FLOAT_TOLERANCE, MIXED_TOLERANCE, tolerance_of, verify


def test_integers_have_no_tolerance(quantized, built):
    integer, floats = built().steps, qtvm.build(quantized.prepared).steps
    assert tolerance_of(integer) == 0
    assert tolerance_of(floats) == FLOAT_TOLERANCE
    assert tolerance_of(integer + floats) == MIXED_TOLERANCE


def test_one_bit_fails_an_integer_model_and_nan_fails_any():
    logits = np.array([[1, -4], [2, 3]], "float32")
    close = np.nextafter(logits, 9, dtype="float32")
    assert verify(logits, logits.copy(), 0).passed
    assert not verify(logits, close, 0).passed
    assert verify(logits, close, FLOAT_TOLERANCE).passed
    assert not verify(logits, close, FLOAT_TOLERANCE).identical
    assert not verify(logits, logits + 0.01, FLOAT_TOLERANCE).passed
    assert not verify(logits, logits * np.nan, MIXED_TOLERANCE).passed
