"""LoRA adapters: PEFT's files, and the slots that hold their weights beside a rank's own."""
