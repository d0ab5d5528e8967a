"""What a method is written against. All of it is public, through `workbench.methods`."""
