"""Result schemas, with their serialization, rendering and file output."""
