"""What Ape-X and R2D2 share: their common settings, the dueling heads, exploration, and the learner's update."""
