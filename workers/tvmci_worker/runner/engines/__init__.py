"""The engines, which load a program and run it. `engine` defines their interface, and `loading` picks one."""
