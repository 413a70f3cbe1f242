"""Machinery of the rank laws: processes on loopback that all run one program."""
