"""One adapter for each library that memguard knows. ``memguard.adapters`` lists and loads them."""
