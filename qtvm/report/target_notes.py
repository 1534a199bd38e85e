"""What to know about a run whose target is not this machine."""

from collections.abc import Iterator

from qtvm.report import formats
from qtvm.report.records import Result


def target_notes(result: Result) -> Iterator[str]:
    target, verification = result["target"], result.get("verification")
    if board := target.get("board"):
        yield (
            f"Latency is measured on {board['address']} ({formats.counted(board['cores'], 'core')})"
            ", without transfer time. torch does not run there, so it has none."
        )
    elif not target["runs_here"]:
        yield f"This machine cannot run code for {target['cpu']}, so latency is not measured."
    if not target["runs_here"]:
        unproven = "" if verification else " The build for the target has not been run."
        yield f"Accuracy is that of the same model built for this machine.{unproven}"
    if verification:
        yield _verified(result)
    if estimates := result.get("estimates"):
        yield (
            f"Cycles are estimates for one core, not measurements: what {estimates['tool']} gives "
            "each block of the built code, times how often it ran under qemu. They leave out "
            f"{estimates['left_out']}."
        )
    elif verification and not board and not result["error"]:
        yield "There are no cycle estimates, because this qemu was built without plugins."


def _verified(result: Result) -> str:
    found = result["verification"]
    logits = f"On {found['device']}, the logits of {formats.counted(found['images'], 'image')}"
    if found["identical"]:
        return f"{logits} are identical to this machine's."
    limit = f"; with float layers the tolerance is {found['tolerance']:.0e}"
    differ = f"differ from this machine's by {found['difference']:.1e} of the largest"
    return f"{logits} {differ}{limit if found['tolerance'] else ''}."
