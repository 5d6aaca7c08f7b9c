"""What Lowtide knows of an optimizer: what it holds, and how to update one weight with it."""
