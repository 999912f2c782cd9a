"""What the rest stands on. It knows neither trees nor learning."""
