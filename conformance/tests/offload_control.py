"""The control among engines: it offloads nothing, so it keeps every promise but the budget."""

from tensorlaws import OffloadSubject

on_device = OffloadSubject(
    name="on_device", manage=lambda module, device, budget: module.to(device)
)
