"""InputStorage. Each module imports only those below it.

storage     the public class, and its saved form
recipes     takes tensor subclasses and sparse tensors apart into plain strided tensors
structure   a snapshot of the containers and objects around the tensors
objects     which objects that snapshot copies, and which it keeps by reference
memory      records and rebuilds the strided tensors that share one storage
"""

from tensorlaws_impl._inputs.memory import TensorMetadata
from tensorlaws_impl._inputs.storage import InputStorage

__all__ = ["InputStorage", "TensorMetadata"]
