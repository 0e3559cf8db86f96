"""Small models, each a script that saves itself as TorchScript."""
