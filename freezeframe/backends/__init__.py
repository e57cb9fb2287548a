"""Where models run. All device and process code lives here."""
