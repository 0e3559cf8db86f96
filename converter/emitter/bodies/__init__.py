"""Write a method's ops as named, polished Python statements."""
