"""From a TorchScript archive to the IR. `reading` gives typed graphs and objects, and `program` translates them."""
