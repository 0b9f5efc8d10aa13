"""The backend that streams windows through the stages in bounded memory."""
