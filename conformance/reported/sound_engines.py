"""Sound engines and a sound recorder. The reported faults are changes to these."""

import functools
import threading

from tensorlaws import OffloadSubject, RecorderSubject
from tensorlaws_impl import InputStorage

ONE_CALL_AT_A_TIME = threading.RLock()


class Resident:
    """Keeps every weight on the device, and so every promise but the budget."""

    waived = ("budget",)

    def __init__(self, module, device):
        self.module, self.device = module, device
        self.attach()

    def attach(self):
        self.module.to(self.device)

    @classmethod
    def adapter(cls, name, **options):
        return OffloadSubject(
            name=name,
            manage=lambda module, device, budget: cls(module, device).module,
            waives=dict.fromkeys(cls.waived, "the design leaves it out"),
            **options,
        )


class Hooked(Resident):
    """For inference: weights rest on the host, and visit the device for the length of a call."""

    waived = ("budget", "training", "access")

    def attach(self):
        self.depth = 0
        super().attach()
        self.release(self.module)
        # Forward hooks would miss an interrupt, and a wrapped forward would miss users' hooks.
        for layer in self.module.modules():
            layer._call_impl = functools.partial(self.call, layer)

    def call(self, layer, *args, **kwargs):
        with ONE_CALL_AT_A_TIME:
            self.depth += 1
            try:
                if self.depth == 1:
                    self.fetch(layer)
                return type(layer)._call_impl(layer, *args, **kwargs)
            finally:
                self.depth -= 1
                if self.depth == 0:
                    self.release(layer)

    def fetch(self, layer):
        for weight in layer.parameters():
            self.move(weight, self.device)

    def release(self, layer):
        for weight in layer.parameters():
            self.move(weight, "cpu")

    def move(self, weight, device):
        weight.data = weight.data.to(device)


class Recorder(InputStorage):
    @classmethod
    def adapter(cls, name, **options):
        return RecorderSubject(name=name, make=cls, **options)


SUBJECTS = [Resident.adapter("resident"), Hooked.adapter("hooked"), Recorder.adapter("recorder")]
