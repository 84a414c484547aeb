"""The bytes of a checkpoint's safetensors files: where they lie, how they are read ahead, and their digest."""
