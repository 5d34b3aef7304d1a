"""Answers to lesson 7. In the notebook, `%run -i solutions/lesson_07.py` puts them in place of yours."""

from course import answer

SCORES = answer("5_wgmma.cu")
TMA_LOADS = answer("6_tma.cu")
WAIT_UNTIL_EMPTY = answer("7_warp_specialisation.cu")
TURNS = answer("8_ping_pong.cu")
MY_TILES = answer("9_persistence.cu")
