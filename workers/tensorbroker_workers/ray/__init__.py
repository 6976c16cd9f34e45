"""`train --ray`. Ray finds a place for each process; experience and weights go through the brokers."""
