"""Functions from an agent to an agent."""
