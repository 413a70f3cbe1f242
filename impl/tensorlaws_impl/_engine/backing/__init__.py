"""Where the bytes of a chunk rest while they are off the device."""
