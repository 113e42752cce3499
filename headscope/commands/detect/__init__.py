"""What does each head attend to, and what is it called?"""
