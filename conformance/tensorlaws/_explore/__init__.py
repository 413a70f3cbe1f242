"""``tensorlaws explore``: search for faults for as long as the user allows.

``command`` watches the workers, and in each of them ``search`` runs one case after another. A case
comes from a ``space``: a ``machine`` that builds it step by step, or a law's own strategies.
``steering`` proposes its choices, with hints from the subject's ``source``. ``faults`` explains
what fails, and all that must outlive a worker is in its ``memory``.
"""
