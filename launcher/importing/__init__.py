"""`launch import`: a set-up in another form as a plain config. Start reading at forms.py."""
