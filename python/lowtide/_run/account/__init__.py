"""What a device holds and may hold. Real steps and predictions ask the same objects."""
