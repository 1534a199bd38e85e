"""A device that really runs models, but makes their times up."""

from contextlib import nullcontext
from types import SimpleNamespace

from qtvm.tuning import tuner


class Scripted:
    """Any schedule but the default takes half the time. Each checked build takes a second."""

    def __init__(self):
        self.now, self.defaults = 0, None

    def changed(self, model):
        self.defaults = self.defaults or {s["workload"]: s["schedule"] for s in model.steps}
        return [s for s in model.steps if s["schedule"] != self.defaults[s["workload"]]]

    def run(self, model, *inputs):
        self.now += 1
        return model(*inputs)

    def profile(self, model, *inputs, seconds):
        changed = self.changed(model)
        return [self.step_time(step, step in changed) for step in model.steps]

    def step_time(self, step, is_changed):
        return 0 if not step["workload"] else 0.5 if is_changed else 1

    def time(self, model, *inputs, seconds):
        return [sum(self.profile(model, seconds=seconds))]


def tune_on(device, monkeypatch):
    monkeypatch.setattr(tuner, "open_device", lambda *_: nullcontext(device))
    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: device.now))
