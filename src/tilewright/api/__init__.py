"""The public calls. They check arguments, lower them to problems, and hand those to a back end."""
