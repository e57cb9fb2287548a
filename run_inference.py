"""Using a trained model, for launchers that want a script: python run_inference.py eval runs/demo shapes"""

from freezeframe.cli import main

if __name__ == "__main__":
    main()
