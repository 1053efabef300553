"""What the machines offer: element types, and targets."""
