"""What Ape-X, R2D2 and DPG share: their common settings, the learner's update, dueling heads and exploration."""
