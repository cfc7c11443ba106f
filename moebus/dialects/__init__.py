"""Translation between each API dialect and the internal chat model."""
