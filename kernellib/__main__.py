from kernellib.cli import app

app(prog_name="kernellib")
