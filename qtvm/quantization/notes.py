"""Sentences for the report that several schemes need."""

from collections.abc import Sequence

NAMED = 6


def float_layers_note(layers: Sequence[str], reason: str) -> list[str]:
    """One sentence that names the layers left in float, or none if there are none."""
    names = list(dict.fromkeys(layers))
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return [f"Layers that stay in float, as {reason}: {', '.join(names[:NAMED])}{more}."] * bool(
        names
    )
