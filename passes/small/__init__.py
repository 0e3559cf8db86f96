"""The small op set that writers read: its graph, how its nodes are made, and what they mean."""
