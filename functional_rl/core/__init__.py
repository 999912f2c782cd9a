"""The records and protocols that pass between the layers. They know no algorithm."""
