"""tensordict's UnbatchedTensor, an entry that all the elements of a batch share."""

from tensordict import UnbatchedTensor

from tensorlaws import TensorSubject

unbatched = TensorSubject(
    name="tensordict_unbatched", wrap=UnbatchedTensor, unwrap=lambda t: t._base_tensor()
)
