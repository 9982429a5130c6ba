"""The tables have no models, since Duto uses them without Django too."""
