"""What any release saved must load in this one. Never write the files in saved/ again."""

import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

from tensorlaws_impl import InferenceParameter, InputStorage, MetaTensor

SAVED = Path(__file__).parent / "saved"


def from_pickle():
    return pickle.loads((SAVED / "format-1.pickle").read_bytes())


def from_torch():
    return torch.load(SAVED / "format-1.pt", weights_only=True)


@pytest.mark.parametrize("load", [from_pickle, from_torch])
def test_meta_tensor(load):
    x = load()["meta_tensor"]
    assert type(x) is MetaTensor and isinstance(x, torch.nn.Parameter) and x.requires_grad
    assert (x.shape, x.stride(), x.storage_offset()) == ((2, 2), (4, 2), 5)
    assert (x.dtype, str(x.device), x.untyped_storage().nbytes()) == (torch.half, "cuda:1", 24)


@pytest.mark.parametrize("load", [from_pickle, from_torch])
def test_inference_parameter(load):
    p = load()["inference_parameter"]
    assert (type(p), p.dtype, p.tolist()) == (InferenceParameter, torch.int8, [[1, 2], [3, 4]])
    assert {n: t.tolist() for n, t in p.aux_attrs.items()} == {"scale": [0.25], "idx": [1, 0]}
    assert p.group_size == 2


def test_input_storage():
    storage = from_pickle()["input_storage"]
    assert type(storage) is InputStorage
    got = storage.get()
    ids, tail = got["ids"]
    assert (ids.tolist(), tail.tolist(), tail.storage_offset()) == ([0, 1, 2], [1, 2], 1)
    assert tail.untyped_storage() is ids.untyped_storage()
    assert (type(got["weight"]), got["weight"].tolist()) == (torch.nn.Parameter, [1, 1])
    assert got["sparse"].to_dense().tolist() == [0, 7]
    assert got["label"] == "text"


def test_saved_files_name_public_paths_alone():
    saved = pickle.dumps(from_pickle(), protocol=2)  # torch.save's
    names = {arg for op, arg, _ in pickletools.genops(saved) if op.name == "GLOBAL"}
    assert {name.split()[0] for name in names if "tensorlaws" in name} == {"tensorlaws_impl"}


def test_map_location_moves_the_fake_device():
    loaded = torch.load(SAVED / "format-1.pt", map_location="cpu")
    assert loaded["meta_tensor"].device == torch.device("cpu")


@pytest.mark.parametrize("name", ["meta_tensor", "inference_parameter", "input_storage"])
def test_a_later_format_is_refused_clearly(name, monkeypatch):
    value, file = from_pickle()[name], io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setitem(type(value).__setstate__.__globals__, "FORMAT", 99)
        pickle.dump(value, file)
    with pytest.raises(ValueError, match=r"format 99.*upgrade tensorlaws"):
        pickle.loads(file.getvalue())
