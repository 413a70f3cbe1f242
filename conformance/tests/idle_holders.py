"""Holders and recorders on which nothing happens, so that nothing may pass."""

from tensorlaws import RecorderSubject, StateSubject
from tensorlaws_impl import InputStorage, StatefulTensor


def refuse(*arguments):
    raise NotImplementedError


class RefusingHolder(StatefulTensor):
    trans_state = set_null = reset_payload = copy_payload = move_to = refuse


class RefusingRecorder(InputStorage):
    put = get = clear = refuse


class NeverMoves(StatefulTensor):
    def move_to(self, device):
        raise RuntimeError("this payload stays")


class NeverAllocates(InputStorage):
    def put(self, inputs):
        self.inputs = inputs

    def get(self):
        return self.inputs


refusing_holder = StateSubject(name="refusing_holder", make=RefusingHolder)
refusing_recorder = RecorderSubject(name="refusing_recorder", make=RefusingRecorder)
never_moves = StateSubject(name="never_moves", make=NeverMoves)
never_allocates = RecorderSubject(name="never_allocates", make=NeverAllocates)
