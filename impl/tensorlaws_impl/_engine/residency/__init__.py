"""Which chunks are on the device, and the copies that bring them there."""
