"""What every other package uses: errors, limits, tenants and the home folder."""
