"""`patch_loss`, and the fused scores in TRL's trainers."""
