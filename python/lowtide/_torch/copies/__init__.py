"""Has Dynamo trace a repeated layer twice, and copies that trace for the other layers."""
