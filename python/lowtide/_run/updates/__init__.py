"""The update in `train_step`: its order, clipping, and what lives on the host."""
