"""The `frames=` feature: each distinct image of a table is sent once, and stored once, compressed."""
