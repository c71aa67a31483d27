"""Speech for the tests, made by espeak-ng so that the repository holds no audio."""

import subprocess


def speak(text, path, voice="en"):
    """Writes a WAV file (22,050 Hz, mono, 16 bits), and returns its path."""
    command = ["espeak-ng", "--stdin", "-v", voice, "-s", "140", "-w", str(path)]
    subprocess.run(command, input=text.encode(), check=True, timeout=60)
    return path
