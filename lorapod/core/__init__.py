"""What every layer needs: errors, settings, logging, files and units."""
