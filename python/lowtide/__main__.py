from lowtide._cli import run

run()
