"""Lets transformers' Trainer save a sharded model.

It takes the state dict on the first rank alone, which would wait for the others in vain. It has no
hook that all ranks pass before that, so its method is wrapped. Other models are saved as before.
"""

import functools
import sys
from typing import Any

from tensorlaws_impl._engine.tensors.wrappers import chunk_tensors_in


def gather_when_trainer_saves() -> None:
    """It acts once, and only if the program has imported the Trainer."""
    trainer_class: Any = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if trainer_class is None or hasattr(trainer_class.save_model, "gathers"):
        return
    original = trainer_class.save_model

    @functools.wraps(original)
    def save_model(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        params = (each for param in trainer.model.parameters() for each in chunk_tensors_in(param))
        if all(each._has_all_bytes() for each in params):
            return original(trainer, *args, **kwargs)
        trainer._save = functools.partial(trainer._save, state_dict=trainer.model.state_dict())
        try:
            return original(trainer, *args, **kwargs)
        finally:
            del trainer._save

    vars(save_model)["gathers"] = True
    trainer_class.save_model = save_model
