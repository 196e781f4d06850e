string name
string state
string type
