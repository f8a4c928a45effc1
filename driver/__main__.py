from driver.commands.main import main

main()
